# What every compose file's server has in common.
services:
  server:
    build: ..
    image: quantwire:local
    pull_policy: build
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
