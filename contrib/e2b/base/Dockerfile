# The template that E2B's clients ask for by default. docs/e2b.md says how to build it.
FROM debian:12

# iproute2, procps and curl are what the clients' ready commands use.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      build-essential ca-certificates curl git iproute2 jq less nodejs npm procps \
      python-is-python3 python3 python3-dev python3-pip python3-venv sudo unzip wget \
 && rm -rf /var/lib/apt/lists/*

# A sandbox is there to be changed, so pip may install beside the system's packages.
RUN rm /usr/lib/python3*/EXTERNALLY-MANAGED \
 && useradd --create-home --shell /bin/bash user \
 && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user \
 && chmod 440 /etc/sudoers.d/user

USER user
