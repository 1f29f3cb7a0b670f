package layout

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// Within reports whether a clean, absolute path is dir or lies beneath it.
func Within(path, dir string) bool {
	return strings.HasPrefix(path+"/", strings.TrimSuffix(dir, "/")+"/")
}

// kernelDirs are the jail's own to any depth.
var kernelDirs = []string{"/dev", "/proc", "/sys"}

// ownDirs are those that a job needs to find as they are. An allowed name means the program in one of the last ones.
var ownDirs = append([]string{WorkspacePath, HomePath, TmpPath, "/var/tmp", "/etc", "/lib", "/lib64", "/usr/lib"}, strings.Split(SystemPath, ":")...)

// CheckTarget says why nothing can be put at a clean, absolute path of a jail, if that is so.
func CheckTarget(path string) error {
	for _, own := range kernelDirs {
		if Within(path, own) {
			return fmt.Errorf("%s lies in the sandbox's own %s", path, own)
		}
	}
	if strings.HasPrefix(path, "/etc/ld.so") {
		return fmt.Errorf("%s would change what each of the sandbox's programs loads", path)
	}
	if dir := filepath.Dir(path); slices.Contains(strings.Split(SystemPath, ":"), dir) {
		return fmt.Errorf("%s would pass for one of the sandbox's own programs", path)
	}
	for _, own := range ownDirs {
		if Within(own, path) {
			return fmt.Errorf("%s would hide the sandbox's own %s", path, own)
		}
	}
	return nil
}

// IsFromHome reports whether a path starts at "~".
func IsFromHome(path string) bool { return Within(path, "~") }
