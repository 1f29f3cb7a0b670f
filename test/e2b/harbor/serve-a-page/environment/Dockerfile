FROM debian:12
COPY server.pl /srv/
