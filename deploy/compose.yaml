# A scheduler, workers and S3 on one private network. Only the dashboard and S3 are published, on loopback.
name: hopool

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${S3_KEY:?choose a key for the S3 server}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?choose a secret for the S3 server}

x-hopool: &hopool
  image: hopool:0.2.0
  pull_policy: build # Never pull an image of this name from a registry.
  build: { context: .., dockerfile: deploy/Dockerfile, args: { EXTRA: "${EXTRA:-}" } }
  init: true
  environment:
    <<: *keys
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_EC2_METADATA_DISABLED: "true"

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # The master, volume and filer ports serve every object without the keys, so they stay inside the container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false # The image turns it on, which reserves gigabytes for each bucket.
      - -volume.max=0
    environment: *keys
    ports: ["127.0.0.1:8333:8333"] # Never publish 18333, the gRPC port of the S3 server.
    volumes: ["objects:/data"]
    restart: unless-stopped

  scheduler:
    <<: *hopool
    environment: {}
    command: [dask, scheduler, --port, "8786", --dashboard-address, ":8787"]
    ports: ["127.0.0.1:8787:8787"]
    restart: unless-stopped

  worker:
    <<: *hopool
    command: [dask, worker, "tcp://scheduler:8786", --nthreads, "1", --memory-limit, 2GB, --no-dashboard]
    depends_on: [scheduler, s3]
    deploy:
      replicas: 2
      # With EXTRA=pretrained and the NVIDIA Container Toolkit, this gives the workers a GPU:
      # resources: { reservations: { devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }] } }
    restart: unless-stopped # A worker exits with status 0 when its scheduler dies.

  client:
    <<: *hopool
    entrypoint: [hopool]
    command: [--help]
    profiles: [client]

volumes:
  objects:
