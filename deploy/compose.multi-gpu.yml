# One server for each GPU, behind nginx. For another GPU, add a service like gpu1 and a line to nginx.conf.
# QUANTWIRE_API_KEY=... docker compose -f deploy/compose.multi-gpu.yml up
x-replica: &replica
  extends: {file: base.yml, service: replica}
  volumes: ["cache:/cache"]
  environment:
    QUANTWIRE_DEVICE: cuda

services:
  gpu0:
    <<: *replica
    extends: {file: base.yml, service: server} # It builds the image for all.
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}
  gpu1:
    <<: *replica
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}
  nginx:
    image: nginxinc/nginx-unprivileged:1.28-alpine
    ports: ["${QUANTWIRE_LISTEN:-8000}:8080"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    depends_on:
      gpu0: {condition: service_healthy, restart: true}
      gpu1: {condition: service_healthy, restart: true}
    read_only: true
    tmpfs: [/tmp]
    restart: unless-stopped
    stop_grace_period: 40s

volumes:
  cache:
