//go:build testhost

package e2e

import "testing"

// ownProject has the helper open a private home under its unit's restrictions.
func (h *installation) ownProject(t *testing.T) { //nolint:thelper // the step is the test itself
	const home, config = "/home/developer", "/etc/agent-runner/helper.toml"
	d := &desk{T: t, user: addUser(t, "developer", "--groups agent-runner"), home: home, project: home, env: []string{"HOME=" + home}}
	d.sh(`chmod 700 .; mkdir -p own/.vscode kit/{bin,lib}; echo kit >kit/lib/text; printf '#!/bin/sh\ncat $(dirname $0)/../lib/text\n' >kit/bin/kit; chmod -R go= kit; chmod +x kit/bin/kit`)
	d.project = home + "/own"
	d.onPath(home + "/kit/bin")
	const list = "ls " + helperState + "/volumes"
	volumes := asRoot(t, list)
	const use = "pwd; kit; echo job >" + home + "/kit/lib/text; echo x >>~/.cache/count; wc -l <~/.cache/count"
	d.equal("two jobs", d.inside(use)+d.inside(use), d.project+"\nkit\n1\n"+d.project+"\nkit\n2\n")
	asRoot(t, "cd "+home+"/kit; echo denied >denied; echo granted >granted; chgrp agent-runner denied granted; chmod 604 denied; chmod 640 granted")
	d.equal("what the caller's group may read", d.inside("cd "+home+"/kit; cat granted; ! cat denied 2>/dev/null"), "granted\n")
	d.contains("--live by default", d.try("true", "--live").stderr, "writable_roots")

	restart := "; systemctl reset-failed 'agent-runner*'; systemctl restart " + daemonUnit
	asRoot(t, "sed -i 's|^#writable_roots = .*|writable_roots = [\"/home\"]|' "+config+restart)
	defer asRoot(t, "sed -i 's|^writable_roots = .*|#writable_roots = []|' "+config+restart)
	d.inside("echo job >f; ! touch .vscode/tasks.json 2>/dev/null", "--live")
	d.equal("the job's file", d.sh("cat f; stat -c %U f; ls .vscode"), "job\ndeveloper\n")
	succeed(t, d.cli("gc", "--older-than", "0s"))
	d.equal("the volumes after a gc", asRoot(t, list), volumes)
}
