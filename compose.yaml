# Two gateways on one Valkey. docs/operating/fleet.md says what to put in .env.
x-gateway: &gateway
  build: .
  restart: unless-stopped
  stop_grace_period: 2m # streams finish before a gateway stops
  depends_on: [valkey]
  environment:
    REHIT_UPSTREAM: ${REHIT_UPSTREAM:?a URL, openai or anthropic}
    REHIT_STORE: redis://:${VALKEY_PASSWORD:?make one with openssl rand -hex 32}@valkey:6379
    REHIT_SECRET: ${REHIT_SECRET:?make one with openssl rand -hex 32}
    REHIT_ADMIN_TOKEN: ${REHIT_ADMIN_TOKEN:?make one with openssl rand -hex 32}
    REHIT_ENCRYPTION_KEY: ${REHIT_ENCRYPTION_KEY:-}
    REHIT_MAX_SIZE: 1GB

services:
  gateway-1:
    <<: *gateway
    ports: ["127.0.0.1:8484:8484"]
  gateway-2:
    <<: *gateway
    ports: ["127.0.0.1:8485:8484"]
  valkey:
    image: valkey/valkey:9
    restart: unless-stopped
    command:
      - valkey-server
      - --requirepass
      - ${VALKEY_PASSWORD:?make one with openssl rand -hex 32}
      - --maxmemory
      - 2gb
      - --maxmemory-policy
      - volatile-lru
    volumes: ["valkey:/data"]

volumes:
  valkey:
