# The daemon. Build it from the repository's root: docker build -f deploy/Dockerfile -t batchproc .
FROM python:3.13 AS build
COPY pyproject.toml setup.py MANIFEST.in README.md /source/
COPY batchproc /source/batchproc
ARG EXTRAS=daemon,rules
RUN python -m venv /opt/batchproc && /opt/batchproc/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.13-slim
COPY --from=build /opt/batchproc /opt/batchproc
RUN useradd --uid 10001 batchproc && install -d -o batchproc /var/lib/batchproc
USER 10001
ENV PATH=/opt/batchproc/bin:$PATH
ENV BATCHPROC_STORE=/var/lib/batchproc/store
ENV BATCHPROC_GRPC=0.0.0.0:4317 BATCHPROC_HTTP=0.0.0.0:4318 BATCHPROC_ADMIN=0.0.0.0:13133
VOLUME /var/lib/batchproc
EXPOSE 4317 4318 13133
ENTRYPOINT ["batchproc"]
CMD ["serve"]
