# BASE is any Debian-based image with Python 3.14 or later and its venv module. The extra "text" needs 3.14.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build
# Extras to install as well, such as "text".
ARG EXTRAS=""
WORKDIR /source
COPY . .
RUN python -m venv /opt/explorank \
    && /opt/explorank/bin/pip install --no-cache-dir -c constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
RUN groupadd --gid 10001 explorank \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /data explorank \
    && install -d -o 10001 -g 0 -m 0770 /data
COPY --from=build /opt/explorank /opt/explorank
# On a non-loopback address the service starts only with an API key, such as EXPLORANK_ADMIN_KEY.
ENV PATH=/opt/explorank/bin:$PATH \
    EXPLORANK_HOST=0.0.0.0 \
    EXPLORANK_PORT=8000 \
    EXPLORANK_DATA_DIR=/data
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-I", "-c", \
    "import http.client, os, sys; \
    connection = http.client.HTTPConnection('127.0.0.1', int(os.environ['EXPLORANK_PORT']), timeout=4); \
    connection.request('GET', '/healthz'); \
    sys.exit(connection.getresponse().status != 200)"]
ENTRYPOINT ["explorank"]
CMD ["serve"]
