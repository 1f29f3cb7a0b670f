#!/bin/bash
[ "$(cat /app/answer.txt)" = fig ] && reward=1 || reward=0
echo $reward >/logs/verifier/reward.txt
