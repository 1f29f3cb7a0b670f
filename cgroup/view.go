package cgroup

import "path/filepath"

// A Part is what a job is shown of its group in one hierarchy.
type Part struct {
	// Name is where runtimes look for it beneath /sys/fs/cgroup, and Path is where the host has it.
	Name, Path string
}

// Parts returns the group as runtimes expect to find it: all on v2, or all on v1.
func (g *Group) Parts() (parts []Part) {
	for _, c := range controllers {
		if n, ok := g.nodes[c]; ok && n.version == V1 {
			parts = append(parts, Part{string(c), n.dir})
		}
	}
	if n, ok := g.nodes[Memory]; ok && n.version == V2 {
		return []Part{{"", n.dir}}
	}
	// Java takes v1 for absent unless something of this controller is mounted too. The directory would name other groups.
	if parts != nil && g.cpuset != "" {
		parts = append(parts, Part{"cpuset/cpuset.cpus", filepath.Join(g.cpuset, "cpuset.cpus")})
	}
	return parts
}
