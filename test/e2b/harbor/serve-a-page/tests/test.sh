#!/bin/bash
[ "$(cat </dev/tcp/127.0.0.1/7000)" = served ] && reward=1 || reward=0
echo $reward >/logs/verifier/reward.txt
