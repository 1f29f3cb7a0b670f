package rootfs

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const (
	// IDs is how many uids and gids a sandbox on an image has, from 0 on.
	IDs = 65_536
	// nobody owns the files whose owners lie beyond those.
	nobody = 65_534
)

// A User is who a process is.
type User struct {
	// Name is empty for a uid that the image does not list.
	Name, Home string
	UID, GID   int
	// Groups are the supplementary ones.
	Groups []int
}

// A table is the text of /etc/passwd or /etc/group.
type table string

// rows yields each entry's fields. The third is an id, and those that it lacks are empty.
func (text table) rows(yield func(row [7]string) bool) {
	for line := range strings.Lines(string(text)) {
		var row [7]string
		line = strings.TrimSpace(line)
		for i := range row {
			row[i], line, _ = strings.Cut(line, ":")
		}
		if isID(row[2]) && !strings.HasPrefix(row[0], "#") && !yield(row) {
			return
		}
	}
}

func isID(text string) bool {
	return text != "" && len(text) <= 10 && strings.Trim(text, "0123456789") == ""
}

// find returns the id for a name or a number, and the first row that has it, or nil.
// A number is never taken for a name, or an image could make root of the user 1000.
func (text table) find(what, wanted string) (id int, row []string, _ error) {
	number, byID := wanted, isID(wanted)
	for each := range text.rows {
		if byID && strings.TrimLeft(each[2], "0") == strings.TrimLeft(wanted, "0") || !byID && each[0] == wanted {
			row = slices.Clone(each[:])
			break
		}
	}
	switch {
	case row != nil:
		number = row[2]
	case wanted == "root":
		number = "0"
	case !isID(wanted):
		return 0, nil, fmt.Errorf("the sandbox has no %s %.80q", what, wanted)
	}
	if id, _ = strconv.Atoi(number); id >= IDs { // It has only digits.
		return 0, nil, fmt.Errorf("the %s %.80q has the id %d, and a sandbox's ids end at %d", what, wanted, id, IDs-1)
	}
	return id, row, nil
}

// LookUp returns the user for a name, a uid, or either with a colon and a group. As in Docker, a uid need not be listed,
// and a user has supplementary groups only if no group is named.
func (t *Tree) LookUp(spec string) (u User, err error) {
	name, group, _ := strings.Cut(spec, ":")
	userText, errUsers := t.Text("/etc/passwd")
	groupText, errGroups := t.Text("/etc/group")
	if err := cmp.Or(errUsers, errGroups); err != nil && name != "root" && name != "0" { // Root must be able to mend them.
		return u, err
	}
	users, groups := table(userText), table(groupText)
	var row []string
	if u.UID, row, err = users.find("user", cmp.Or(name, "0")); err != nil {
		return u, err
	}
	primary := "0"
	switch {
	case row != nil:
		u.Name, primary, u.Home = row[0], row[3], row[5]
	case u.UID == 0:
		u.Name, u.Home = "root", "/root"
	}
	u.Home = cmp.Or(u.Home, "/")
	if u.GID, _, err = groups.find("group", cmp.Or(group, primary)); err != nil || group != "" {
		return u, err
	}
	u.Groups = []int{u.GID}
	has := map[int]bool{u.GID: true}
	for row := range groups.rows {
		gid, _ := strconv.Atoi(row[2]) // It has only digits.
		if u.Name != "" && gid < IDs && !has[gid] && strings.Contains(","+row[3]+",", ","+u.Name+",") {
			u.Groups, has[gid] = append(u.Groups, gid), true
		}
	}
	return u, nil
}

// lookUpOwner is LookUp for files. A uid that is not listed is its own group.
func (t *Tree) lookUpOwner(spec string) (uid, gid int, _ error) {
	u, err := t.LookUp(spec)
	if !strings.Contains(spec, ":") && (u.Name == "" || isID(spec)) {
		u.GID = u.UID
	}
	return u.UID, u.GID, err
}
