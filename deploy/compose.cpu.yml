# QUANTWIRE_API_KEY=... docker compose -f deploy/compose.cpu.yml up
services:
  quantwire:
    extends: {file: base.yml, service: server}
    ports: ["${QUANTWIRE_LISTEN:-8000}:8000"]
    volumes: ["cache:/cache"]
    environment:
      QUANTWIRE_DEVICE: cpu

volumes:
  cache:
