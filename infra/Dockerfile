# From the repository's root: docker build -f infra/Dockerfile --target api|airflow|trainer .

FROM python:3.11-slim-bookworm AS base
# The owner of a workspace that is mounted from the host.
ARG UID=1000
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid "$UID" --create-home dujour
ENV PYTHONUNBUFFERED=1 VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH

# Each image copies a virtual environment from its own build stage, so it has neither uv nor the source tree.
# The groups are those of pyproject.toml.
FROM base AS builder
COPY . /src
WORKDIR /src
ENV UV_CONSTRAINT=/src/constraints.txt UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
RUN pip install --no-cache-dir -c constraints.txt uv && python -m venv "$VIRTUAL_ENV"

FROM builder AS api-packages
RUN uv pip install --group api && uv pip install --no-deps .

FROM builder AS trainer-packages
RUN uv pip install --group trainer "tensorflow[and-cuda]" && uv pip install --no-deps .

FROM builder AS airflow-packages
RUN uv pip install ".[postgres]"

FROM base AS api
COPY --from=api-packages /opt/venv /opt/venv
USER dujour
WORKDIR /workspace
EXPOSE 8000
CMD ["dujour", "serve", "--host", "0.0.0.0", "--port", "8000"]

FROM base AS airflow
COPY --from=airflow-packages /opt/venv /opt/venv
RUN ln -s "$(dujour dags)" /opt/dags && install -d -o dujour /opt/airflow
ENV AIRFLOW_HOME=/opt/airflow AIRFLOW__CORE__DAGS_FOLDER=/opt/dags AIRFLOW__CORE__LOAD_EXAMPLES=false \
    DUJOUR_WORKSPACE=/workspace
USER dujour
WORKDIR /workspace

FROM base AS trainer
COPY --from=trainer-packages /opt/venv /opt/venv
# SageMaker mounts /opt/ml for root. A job starts as root, takes ownership of its outputs, and then runs as RUN_AS.
ARG RUN_AS=dujour
ENV DUJOUR_TRAINER_USER=$RUN_AS NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["python", "-P", "-m", "dujour_trainers"]
