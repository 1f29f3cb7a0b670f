package sandbox

import (
	"io"
	"math/rand/v2"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A command runs on as many CPUs as its limit has, so that it counts them right. It takes those with the fewest commands.
// Each claim is a lock on one byte of a file, so the runners that share a store see each other's, and a crash leaves none.

// claimsPerCPU is the length of each CPU's range of bytes.
const claimsPerCPU = 1 << 20

// ClaimCPUs chooses count of total CPUs, until release. If the file cannot be used, it chooses at random.
func ClaimCPUs(path string, count, total int) (_ guestproto.CPUs, release func()) {
	if count >= total {
		return guestproto.CPUs{Count: count}, func() {}
	}
	first := rand.IntN(total) // Runners with different stores should differ, and nothing else depends on it.
	ranks := make([]int, total)
	for i := range ranks {
		ranks[i] = (first + i) % total
	}
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return guestproto.CPUs{Count: count, Ranks: ranks[:count]}, func() {}
	}
	claims := claimsFile(f.Fd())
	const attempts = 8 // Another runner may take the same byte first.
	for range attempts {
		if claims.takeLeastUsed(ranks, count) {
			break
		}
	}
	return guestproto.CPUs{Count: count, Ranks: ranks[:count]}, func() { f.Close() }
}

type claimsFile uintptr

// takeLeastUsed moves the count least used CPUs to the front of ranks, and claims all or none of them.
func (f claimsFile) takeLeastUsed(ranks []int, count int) bool {
	held, idle := map[int][]int64{}, 0
	looked := ranks
	for i, rank := range ranks {
		if held[rank] = f.heldIn(int64(rank)*claimsPerCPU, int64(rank+1)*claimsPerCPU); held[rank] == nil {
			idle++
		}
		if idle == count {
			looked = ranks[:i+1]
			break
		}
	}
	slices.SortStableFunc(looked, func(a, b int) int { return len(held[a]) - len(held[b]) })
	for _, rank := range ranks[:count] {
		free := int64(rank) * claimsPerCPU
		for slices.Contains(held[rank], free) {
			free++
		}
		if f.control(unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: free, Len: 1}) != nil {
			_ = f.control(unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK}) // Closing the file does the same.
			return false
		}
	}
	return true
}

// heldIn returns the bytes from start to end that others have locked.
func (f claimsFile) heldIn(start, end int64) []int64 {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: start, Len: end - start}
	if start >= end || f.control(unix.F_OFD_GETLK, &lock) != nil || lock.Type == unix.F_UNLCK {
		return nil
	}
	at := max(lock.Start, start)
	return slices.Concat(f.heldIn(start, at), []int64{at}, f.heldIn(at+1, end))
}

func (f claimsFile) control(command int, lock *unix.Flock_t) error {
	lock.Whence = io.SeekStart
	return sys.FcntlFlock(uintptr(f), command, lock)
}
