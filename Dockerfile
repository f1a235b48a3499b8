# The steps of docs/offline.md. The full Python image has the C compiler that Triton kernels need.
FROM python:3.11 AS gather
COPY . /source
RUN pip wheel --no-cache-dir --wheel-dir /wheels /source

FROM python:3.11
RUN --network=none --mount=from=gather,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-index --find-links /wheels spanwise
ENV HF_HUB_OFFLINE=1 SPANWISE_MODELS_DIR=/models SPANWISE_STATE=/state/launches.json
EXPOSE 8000
VOLUME /state
ENTRYPOINT ["spanwise", "serve", "--host", "0.0.0.0"]
