package fstree

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// ErrHome reports a directory that is not copied whole, because of all the private files in a home directory.
const ErrHome = DeniedError("the directory is a home directory, or holds one")

// The accounts of people have the uid 0, or one in this range.
const firstUserID, lastUserID = 1000, 60000

// unknownDotFile is matched only by a pattern that takes the settings of every program.
const unknownDotFile = ".\x01/\x01"

// CheckNotHome returns ErrHome for a directory that is a home directory or holds one, unless include narrows it.
func CheckNotHome(dir string, include Globs) error {
	if len(include) > 0 && !include.Match(unknownDotFile) {
		return nil
	}
	actual, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return nil //nolint:nilerr // Whoever opens the directory reports that.
	}
	homes := []string{"/", resolved("/home"), resolved(os.Getenv("HOME"))}
	for uid, home := range accounts { // These are not resolved, since that could mount every one of them.
		if uid == 0 || uid == os.Geteuid() || uid >= firstUserID && uid <= lastUserID {
			homes = append(homes, filepath.Clean(home))
		}
	}
	if slices.ContainsFunc(homes, func(home string) bool { return home == actual || Beneath(home, actual) }) || looksLikeHome(actual) {
		return ErrHome
	}
	return nil
}

// resolved returns a path without its symlinks, or "" if it leads nowhere.
func resolved(path string) string {
	actual, _ := filepath.EvalSymlinks(path)
	return actual
}

// looksLikeHome recognises the home of an account that a directory service has, and /etc/passwd lacks.
func looksLikeHome(dir string) bool {
	return filepath.Dir(dir) == resolved("/home") && slices.ContainsFunc([]string{".profile", ".bashrc", ".zshrc", ".bash_history"}, func(name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return err == nil
	})
}

// HomeOf returns the home directory that /etc/passwd has for a user, or "".
func HomeOf(user int) string {
	for uid, home := range accounts {
		if uid == user {
			return home
		}
	}
	return ""
}

// accounts yields the uid and the home directory of each line of /etc/passwd.
func accounts(yield func(uid int, home string) bool) {
	passwd, _ := os.ReadFile("/etc/passwd") // A container may have none.
	for line := range strings.Lines(string(passwd)) {
		fields := strings.Split(line, ":")
		if len(fields) < 7 {
			continue
		}
		uid, err := strconv.Atoi(fields[2])
		if err == nil && !yield(uid, fields[5]) {
			return
		}
	}
}
