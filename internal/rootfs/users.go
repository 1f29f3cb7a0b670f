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

// A table has the lines of /etc/passwd or /etc/group, each split into its fields. The third is an id.
type table [][]string

func (t *Tree) readTable(path string) (rows table, _ error) {
	text, err := t.Text(path)
	for line := range strings.Lines(text) {
		const most = 7
		if fields := strings.Split(strings.TrimSpace(line), ":"); len(fields) >= 3 && isID(fields[2]) && !strings.HasPrefix(fields[0], "#") {
			rows = append(rows, append(fields, make([]string, most)...))
		}
	}
	return rows, err
}

func isID(text string) bool {
	_, err := strconv.ParseUint(text, 10, 32)
	return err == nil
}

// find returns the id for a name or a number, and the first row that has it, or nil.
// A number is never taken for a name, or an image could make root of the user 1000.
func (rows table) find(what, wanted string) (id int, row []string, _ error) {
	i := slices.IndexFunc(rows, func(row []string) bool { return row[0] == wanted })
	if isID(wanted) {
		i = slices.IndexFunc(rows, func(row []string) bool { return strings.TrimLeft(row[2], "0") == strings.TrimLeft(wanted, "0") })
	}
	number := wanted
	switch {
	case i >= 0:
		row, number = rows[i], rows[i][2]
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
func (t *Tree) LookUp(spec string) (u User, _ error) {
	users, err := t.readTable("/etc/passwd")
	if err != nil {
		return u, err
	}
	groups, err := t.readTable("/etc/group")
	if err != nil {
		return u, err
	}
	name, group, _ := strings.Cut(spec, ":")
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
	for _, row := range groups {
		gid, _ := strconv.Atoi(row[2]) // It has only digits.
		if u.Name != "" && gid < IDs && slices.Contains(strings.Split(row[3], ","), u.Name) && !slices.Contains(u.Groups, gid) {
			u.Groups = append(u.Groups, gid)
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
