name: pgcn

x-pgcn: &pgcn
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    database:
      condition: service_healthy
  # Every PGCN_* setting goes in .env. What follows are this file's defaults for some.
  env_file:
    - path: .env
      required: false
  environment:
    PGCN_DATABASE_URL: ${PGCN_DATABASE_URL:-postgresql://pgcn@database:5432/pgcn}
    PGPASSWORD: ${POSTGRES_PASSWORD:-pgcn}
    PGCN_API_KEY: ${PGCN_API_KEY:-}
    PGCN_ADMIN_KEY: ${PGCN_ADMIN_KEY:-}
    PGCN_METRICS_KEY: ${PGCN_METRICS_KEY:-}
    # Safe only while the port below is published on 127.0.0.1. Set a key before you change that.
    PGCN_ALLOW_UNAUTHENTICATED: ${PGCN_ALLOW_UNAUTHENTICATED:-true}
  volumes:
    - files:/data

services:
  database:
    image: postgres:18-alpine
    # Images before 18 kept the cluster at the root of the volume, where 18 does not look for it.
    entrypoint:
      - sh
      - -c
      - |
        if [ -e /var/lib/postgresql/PG_VERSION ]; then
          echo "The database volume holds your shop in the format of PostgreSQL 17, which 18 cannot open." >&2
          echo "Nothing was changed. Follow 'Upgrading the bundled database' in docs/install.md." >&2
          exit 1
        fi
        exec docker-entrypoint.sh postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: pgcn
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-pgcn}
    volumes:
      - database:/var/lib/postgresql
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "pgcn"]
      interval: 2s
      retries: 30

  api:
    <<: *pgcn
    command: ["pgcn", "serve", "--no-trainer", "--host", "0.0.0.0", "--port", "8000"]
    ports:
      - "127.0.0.1:${PGCN_PORT:-8000}:8000"
    stop_grace_period: 30s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)
      interval: 10s
      start_period: 60s

  trainer:
    <<: *pgcn
    command: ["pgcn", "trainer"]
    healthcheck:
      test: ["CMD", "pgcn", "models"]
      interval: 60s
      start_period: 60s

volumes:
  database:
  files:
