#!/bin/bash
perl /srv/server.pl 7000 >/dev/null 2>&1
