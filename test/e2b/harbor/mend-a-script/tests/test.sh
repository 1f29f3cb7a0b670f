#!/bin/bash
[ "$(id -un): $(total 2 3 4)" = "builder: 9 metres of rope" ] && reward=1 || reward=0
echo $reward >/logs/verifier/reward.txt
