# Lets agent-runner make user namespaces where AppArmor restricts them, as on
# Ubuntu 24.04. It confines nothing. A sandbox's first process inherits the
# profile, and with it the capabilities that it needs inside its namespace.
#
# The package replaces its copy in /etc/apparmor.d on each upgrade: put changes
# in /etc/apparmor.d/local/agent-runner.

abi <abi/4.0>,
include <tunables/global>

profile agent-runner /usr/bin/agent-runner flags=(unconfined) {
  userns,

  include if exists <local/agent-runner>
}
