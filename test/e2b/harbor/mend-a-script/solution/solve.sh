#!/bin/bash
sed -i 's/sum - number/sum + number/' "$(command -v total)"
