import createClient from "openapi-fetch";
import type { paths } from "./schema.mjs";

declare const process: { argv: string[] };
const client = createClient<paths>({ baseUrl: process.argv[2] });

const replies = await Promise.all([
  client.POST("/v1/ops/scale", { body: { x: [1, 2], scale: 2 } }),
  client.POST("/v1/ops/scale", { body: { x: { dtype: "float16", values: [1, 2] }, scale: 3 } }),
  client.POST("/v1/ops/chain", {
    body: { x: [[1, 2]], steps: [{ op: "layer_norm" }, { op: "quantize_linear", scale: 0.001 }] },
  }),
  client.POST("/v1/ops/embed_int8", { body: { x: [Array(384).fill(1)] } }),
]);
const [list, tensor, chain, pipeline] = replies.map(({ data }) => (typeof data === "object" ? data.y : undefined));
console.log(JSON.stringify([list?.values, tensor?.values, chain?.values, pipeline?.shape?.[1]]));
