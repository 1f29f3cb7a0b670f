#!/bin/sh
set -e

# What starts the services.
triggers='agent-runner.socket agent-runner-helper.socket agent-runner.path'
services='agent-runner.service agent-runner-helper.service'
profile=/etc/apparmor.d/agent-runner
helper_state=/var/lib/agent-runner-helper

# False in a chroot or an image build, where units are enabled but not started.
systemd_runs() { [ -d /run/systemd/system ] && ! systemd-detect-virt --quiet --chroot; }

warn() { echo "agent-runner: $*" >&2; }

create_user_and_directories() {
	systemd-sysusers agent-runner.conf
	# Otherwise the next boot does this; in a chroot without /proc it would fail.
	if systemd_runs; then
		systemd-tmpfiles --create agent-runner.conf || warn "could not create the directories in tmpfiles.d"
	fi
}

# Has the new programs take over. The sockets are never restarted, so callers wait in their backlog. A helper that speaks
# the new protocols runs on for as long as it has sandboxes. The argument is the command that manages units.
restart_services() {
	helper=$(systemctl show --property MainPID --value agent-runner-helper.service)
	speaks=$("/proc/$helper/exe" --protocols 2>/dev/null) || speaks=
	if [ "$speaks" != "$(/usr/libexec/agent-runner/agent-runner-helper --protocols)" ]; then
		"$1" try-restart $services
	elif [ "$(systemctl is-active agent-runner.service)" = active ]; then
		"$1" try-restart agent-runner.service
	else
		"$1" reload agent-runner-helper.service
	fi || warn "could not restart: see journalctl -u 'agent-runner*'"
}

# The helper does this too, but cannot write to an assets_dir outside its state directory.
migrate_images() {
	agent-runner image list --helper-config /etc/agent-runner/helper.toml >/dev/null || warn "could not bring the images up to date: run 'agent-runner image list'"
}

apparmor_runs() { systemd_runs && aa-enabled --quiet 2>/dev/null; }

# A parser older than 4.0 rejects the profile, and apparmor.service would fail with it.
install_profile() {
	[ -e /etc/apparmor.d/abi/4.0 ] || return 0
	install -m 644 /usr/share/agent-runner/apparmor/agent-runner "$profile"
	if apparmor_runs; then
		apparmor_parser --replace --skip-read-cache --write-cache "$profile" || warn "could not load $profile"
	fi
}

remove_profile() {
	[ -e "$profile" ] || return 0
	if apparmor_runs; then
		apparmor_parser --remove "$profile" || warn "could not unload $profile"
	fi
	rm -f "$profile"
}

# All that the services leave behind, but the store, its workspaces' volumes and the images that its replays need.
clean_up() {
	remove_profile
	rm -rf --one-file-system "$helper_state/scratch" "$helper_state/embedded" "$helper_state/snapshots" \
		"$helper_state/jail-etc" /run/agent-runner /run/agent-runner-helper || warn "could not remove all of the services' directories"
	rm -f "$helper_state/sandbox-ids"
	rmdir "$helper_state/volumes/shared" "$helper_state/volumes" "$helper_state/layers" "$helper_state/holds" 2>/dev/null || true
	rmdir "$helper_state" 2>/dev/null || true
	if systemd_runs; then
		systemctl daemon-reload || true
		systemctl reset-failed $triggers $services 2>/dev/null || true
	fi
}

mention_store() {
	if [ -d /var/lib/agent-runner ]; then
		echo "agent-runner: keeping the store /var/lib/agent-runner, and the user and group agent-runner"
	fi
	if [ -d "$helper_state/volumes" ]; then
		echo "agent-runner: keeping the files of workspaces, sandboxes, checkpoints and build caches in $helper_state/volumes"
	fi
	if [ -d "$helper_state/assets" ] || [ -d "$helper_state/layers" ]; then
		echo "agent-runner: keeping the images and kernels in $helper_state"
	fi
}

