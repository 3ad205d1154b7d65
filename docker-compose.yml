# QUANTWIRE_API_KEY=... docker compose up
services:
  quantwire:
    extends: {file: deploy/base.yml, service: server}
    ports: ["${QUANTWIRE_LISTEN:-8000}:8000"]
    volumes: ["cache:/cache"]
    environment:
      QUANTWIRE_DEVICE: cuda # A missing GPU is an error, not a silent CPU server.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  cache:
