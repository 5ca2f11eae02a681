FROM python:3.12-slim AS build
# Add semantic or engine for those features: --build-arg EXTRAS=redis,encryption,semantic
ARG EXTRAS=redis,encryption
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/rehit \
    && /opt/rehit/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

FROM python:3.12-slim
RUN useradd --create-home --uid 10001 rehit && install -d -o rehit -m 700 /data
COPY --from=build /opt/rehit /opt/rehit
ENV PATH=/opt/rehit/bin:$PATH REHIT_HOST=0.0.0.0 REHIT_STORE=/data/store XDG_CACHE_HOME=/data/cache
USER rehit
WORKDIR /data
VOLUME /data
EXPOSE 8484
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8484/rehit/ready', timeout=5)"]
ENTRYPOINT ["rehit"]
CMD ["serve"]
