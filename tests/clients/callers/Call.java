import java.math.BigDecimal;
import java.util.Collections;
import java.util.List;
import org.openapitools.client.ApiClient;
import org.openapitools.client.api.OpsApi;
import org.openapitools.client.api.PipelinesApi;
import org.openapitools.client.model.*;

public class Call {
    public static void main(String[] arguments) throws Exception {
        ApiClient client = new ApiClient();
        client.updateBaseUri(arguments[0]);
        OpsApi ops = new OpsApi(client);
        Input list = new Input().values(List.of(1, 2));
        Input tensor = new Input().dtype(DType.FLOAT16).values(List.of(1, 2));
        Chain chain = new Chain()
            .x(new Input().values(List.of(List.of(1, 2))))
            .addStepsItem(new Step(new LayerNormStep().op(LayerNormStep.OpEnum.LAYER_NORM)))
            .addStepsItem(new Step(new QuantizeLinearStep()
                .op(QuantizeLinearStep.OpEnum.QUANTIZE_LINEAR)
                .scale(new InputOrNumber(BigDecimal.valueOf(0.001)))));
        PipelineCall row = new PipelineCall().x(new Input().values(List.of(Collections.nCopies(384, 1))));
        System.out.println(List.of(
            ops.scale(new Scale().x(list).scale(BigDecimal.valueOf(2))).getY().getValues(),
            ops.scale(new Scale().x(tensor).scale(BigDecimal.valueOf(3))).getY().getValues(),
            ops.chain(chain).getY().getValues(),
            new PipelinesApi(client).pipelineEmbedInt8(row).getY().getShape().get(1)));
    }
}
