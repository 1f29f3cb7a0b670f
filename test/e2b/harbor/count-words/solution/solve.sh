#!/bin/bash
sort words.txt | uniq -c | sort -rn | sed -n '1s/.* //p' >answer.txt
