# What every compose file's server has in common.
services:
  # Of several services that share the image, only one may build it.
  server:
    extends: replica
    build: {context: .., args: {TORCH_INDEX: "${TORCH_INDEX:-}"}}
    pull_policy: build
  replica:
    image: quantwire:local
    pull_policy: never
    environment:
      QUANTWIRE_API_KEY: "${QUANTWIRE_API_KEY:?set it to the key that callers must send, such as the output of openssl rand -hex 32}"
      QUANTWIRE_PIPELINES: /pipelines/pipelines.yaml
    volumes:
      - {type: bind, source: "${PIPELINES_DIR:-./pipelines}", target: /pipelines, read_only: true}
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 40s # The drain takes at most 26 s.
