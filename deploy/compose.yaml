# A head and a worker node on one machine, to try `ray job submit`. From the repository's root:
#
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose --file deploy/compose.yaml up --build --wait
name: distseq

x-node: &node
  image: distseq:0.1.0
  pull_policy: never # it is built here, and a registry's image of that name would be someone else's
  init: true # reaps the processes that Ray's workers leave
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}
    RAY_TRAIN_ENABLE_PREEMPTION_WATCHER: "0" # it would ask a cloud's metadata service
  shm_size: 2gb # Ray's object store needs more than a container's 64 MB
  volumes:
    - shared:/shared

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [BASE, TORCH_INDEX_URL, PACKAGES] # from the environment, where it has them
    # Docker forwards a published port to the container's own address, so the dashboard cannot stay on its loopback.
    command: >-
      ray start --head --port 6379 --dashboard-host 0.0.0.0 --num-cpus 1 --object-store-memory 1000000000 --block
    ports:
      - 127.0.0.1:8265:8265
    healthcheck:
      test: [CMD, ray, job, list, --address, "http://127.0.0.1:8265"]
      interval: 15s
      timeout: 30s
      start_period: 2m

  worker:
    <<: *node
    command: ray start --address head:6379 --num-cpus 1 --object-store-memory 1000000000 --block
    depends_on:
      head: {condition: service_healthy}

volumes:
  shared:
