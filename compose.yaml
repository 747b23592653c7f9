# export EXPLORANK_ADMIN_KEY=$(openssl rand -hex 24) && docker compose up --build
services:
  explorank:
    build: .
    environment:
      EXPLORANK_ADMIN_KEY: ${EXPLORANK_ADMIN_KEY:?set it to a secret, which `openssl rand -hex 24` makes}
      EXPLORANK_REDIS_URL: redis://redis:6379
      # Passed on if set.
      EXPLORANK_CLIENT_KEY:
      EXPLORANK_RATING_RANGE:
      EXPLORANK_WORKERS:
    ports:
      - 127.0.0.1:${PORT:-8000}:8000
    depends_on:
      redis:
        condition: service_healthy
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    stop_grace_period: 30s
    restart: unless-stopped

  redis:
    image: redis:8-alpine
    # A rating is on disk before it is acknowledged, and no key is ever evicted to make room.
    command: redis-server --appendonly yes --appendfsync always --maxmemory-policy noeviction
    volumes:
      - redis:/data
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      start_period: 5m # a large log takes a while to load
    stop_grace_period: 1m
    restart: unless-stopped

volumes:
  redis:
