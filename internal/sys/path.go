package sys

import "strconv"

// PathOf returns a path that leads to what a descriptor of this process is open on.
func PathOf(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }
