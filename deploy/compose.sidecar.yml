# A server beside one application, which reaches it by a Unix socket and shared memory. No port is opened.
# QUANTWIRE_API_KEY=... docker compose -f deploy/compose.sidecar.yml up
services:
  quantwire:
    extends: {file: base.yml, service: server}
    network_mode: none
    ipc: shareable
    shm_size: 4g # Docker's own default is 64 MiB.
    volumes: ["cache:/cache", "socket:/run/quantwire"]
    environment:
      QUANTWIRE_UDS: /run/quantwire/server.sock
      QUANTWIRE_SHARED_MEMORY: "true"

  # Put your own image and command here. Segments are private to their user, so it must be the server's.
  application:
    image: quantwire:local
    pull_policy: never
    user: "10001"
    ipc: "service:quantwire"
    volumes: ["socket:/run/quantwire"]
    depends_on:
      quantwire: {condition: service_healthy}
    healthcheck: {disable: true}
    environment:
      QUANTWIRE_API_KEY: "${QUANTWIRE_API_KEY}"
    entrypoint:
      - python
      - -c
      - |
        import os, quantwire
        qw = quantwire.Client("unix:///run/quantwire/server.sock", api_key=os.environ["QUANTWIRE_API_KEY"], shared_memory=True)
        x = qw.empty((1024, 4096), "float32")
        x[:] = 1
        print(qw.l2_normalize(x)[0, 0])

volumes:
  cache:
  socket:
