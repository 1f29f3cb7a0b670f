FROM debian:12
WORKDIR /app
COPY words.txt .
