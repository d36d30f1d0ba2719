FROM python:3.14-slim AS build
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/pgcn/bin:$PATH
WORKDIR /src
COPY constraints.txt ./
RUN python -m venv /opt/pgcn
RUN pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY pyproject.toml README.md LICENSE ./
COPY app app
COPY model model
COPY migrations migrations
RUN pip install --constraint constraints.txt .

FROM python:3.14-slim
RUN useradd --uid 10001 --create-home --home-dir /data pgcn
COPY --from=build /opt/pgcn /opt/pgcn
RUN install --directory --owner pgcn /var/cache/pgcn
ENV PATH=/opt/pgcn/bin:$PATH NUMBA_CACHE_DIR=/var/cache/pgcn
USER 10001
WORKDIR /data
RUN python -m pgcn.precompile
EXPOSE 8000
CMD ["pgcn", "serve", "--host", "0.0.0.0"]
