package sys

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// CgroupUsage is the kernel's account of a cgroup. What it does not account is zero.
type CgroupUsage struct {
	CPU        time.Duration
	PeakMemory int64
	CgroupEvents
}

// CgroupEvents count how often a cgroup has met a limit.
type CgroupEvents struct {
	// OOMKills counts the processes that were killed for lack of memory, whoever lacked it.
	OOMKills int64
	// MemoryAtLimit rises when the memory that is lacking is the cgroup's own.
	MemoryAtLimit int64
	ForksRefused  int64
}

// CgroupEventCount is the number of fields of CgroupEvents.
const CgroupEventCount = 3

// Each returns the counts in the order of their fields.
func (e *CgroupEvents) Each() [CgroupEventCount]*int64 {
	return [...]*int64{&e.OOMKills, &e.MemoryAtLimit, &e.ForksRefused}
}

// ReadCounter reads a cgroup's file that holds one number or, given a key, lines of "key number".
func ReadCounter(fd int, key string) (int64, error) {
	var buf [4096]byte
	n, err := Pread(fd, buf[:], 0)
	if err != nil {
		return 0, err
	}
	if key != "" {
		key += " "
	}
	for line := range strings.Lines(string(buf[:n])) {
		if value, found := strings.CutPrefix(line, key); found {
			return strconv.ParseInt(strings.TrimSpace(value), 10, 64)
		}
	}
	return 0, fmt.Errorf("it has no %q", key)
}

// An EventFile is an open file from which ReadCounter reads a count. File is nil if nothing counts the event.
type EventFile struct {
	File *os.File
	Key  string
}

// EventFiles are the files of the fields of CgroupEvents, for a process that cannot see the group.
type EventFiles [CgroupEventCount]EventFile

// Close closes the files.
func (files *EventFiles) Close() {
	for _, f := range files {
		f.File.Close()
	}
}
