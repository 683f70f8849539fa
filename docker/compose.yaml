# A head that runs the config, and workers, on a network of their own. No port is published.
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   CONFIG=mini.yaml docker compose -f docker/compose.yaml up --build --exit-code-from head
name: unpatch

x-node: &node
  image: unpatch
  init: true
  shm_size: 4gb
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it, as with openssl rand -hex 32}
    HF_TOKEN: ${HF_TOKEN:-}

services:
  head:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile}
    volumes:
      - ../configs:/configs:ro
      - runs:/runs
      - cache:/home/unpatch/.cache
    command:
      - bash
      - -c
      - |
        read -r address < <(exec unpatch node --host head --cores 0 --gpus 0) &&
          exec unpatch run "/configs/$$0" --out "/runs/$${0%.*}" --address "$$address"
      - ${CONFIG:-mini.yaml}

  worker:
    <<: *node
    pull_policy: never # the head builds it
    restart: on-failure
    depends_on: [head]
    command: [unpatch, node, --join, head]
    deploy: # without a GPU, delete this
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  runs:
  cache:
