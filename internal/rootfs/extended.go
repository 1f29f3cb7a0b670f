package rootfs

import (
	"archive/tar"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	// recordPrefix starts the name of the record in which a tar has an extended attribute.
	recordPrefix = "SCHILY.xattr."
	capabilities = "security.capability"
	defaultACL   = "system.posix_acl_default"
	// maxExtended is the kernel's bound on a value, and on a list of names.
	maxExtended = 64 << 10
)

// isPortable reports whether an extended attribute belongs to an image, and not to the host or the file system that had it.
func isPortable(name string) bool {
	if strings.HasPrefix(name, "user.") {
		return !strings.HasPrefix(name, "user.overlay.") && !strings.Contains(name, "=") // No record's name can have that sign.
	}
	return name == capabilities || strings.HasPrefix(name, "system.posix_acl_")
}

// setExtended gives a file or a directory the portable attributes of its entry.
func setExtended(parent int, name string, h *tar.Header) error {
	for record, value := range h.PAXRecords {
		attribute, isExtended := strings.CutPrefix(record, recordPrefix)
		if !isExtended || !isPortable(attribute) || h.Typeflag == tar.TypeSymlink || h.Typeflag == tar.TypeFifo {
			continue
		}
		fd, err := sys.Openat(parent, name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err == nil {
			err = sys.Fsetxattr(fd, attribute, []byte(value), 0)
			unix.Close(fd)
		}
		if err != nil && !strings.HasPrefix(attribute, "user.") { // Those only describe a file, and ext4 has little room for them.
			return fmt.Errorf("set %s: %w", attribute, err)
		}
	}
	return nil
}

// dropExtended removes the portable attributes that a file or a directory has and its entry lacks.
// A directory can have those from a lower layer, and either from its parent's default ACL.
func dropExtended(parent int, name string, h *tar.Header) error {
	if h.Typeflag != tar.TypeDir && (h.Typeflag != tar.TypeReg || !hasDefaultACL(parent)) {
		return nil
	}
	fd, err := sys.Openat(parent, name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var present tar.Header
	if err := getExtended(fd, isPortable, &present); err != nil {
		return err
	}
	for record := range present.PAXRecords {
		if _, wanted := h.PAXRecords[record]; wanted {
			continue
		}
		attribute := strings.TrimPrefix(record, recordPrefix)
		if err := sys.Retry(func() error { return unix.Fremovexattr(fd, attribute) }); err != nil {
			return fmt.Errorf("remove %s: %w", attribute, err)
		}
	}
	return nil
}

func hasDefaultACL(dir int) bool {
	_, err := sys.Fgetxattr(dir, defaultACL, nil)
	return err == nil
}

// getExtended adds the wanted attributes of an open file to its entry.
func getExtended(fd int, wanted func(name string) bool, h *tar.Header) error {
	if size, err := sys.Flistxattr(fd, nil); err == nil && size == 0 || errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	buffer := make([]byte, maxExtended)
	size, err := sys.Flistxattr(fd, buffer)
	if err != nil {
		return err
	}
	for name := range strings.SplitSeq(string(buffer[:size]), "\x00") {
		if !wanted(name) {
			continue
		}
		if size, err = sys.Fgetxattr(fd, name, buffer); err != nil {
			return fmt.Errorf("read %s: %w", name, err)
		}
		if h.PAXRecords == nil {
			h.Format, h.PAXRecords = tar.FormatPAX, map[string]string{}
		}
		h.PAXRecords[recordPrefix+name] = string(buffer[:size])
	}
	return nil
}
