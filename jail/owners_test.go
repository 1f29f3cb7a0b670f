package jail

import (
	"strings"
	"testing"
)

func TestEachIDHasItsStandInButTheCallersOwn(t *testing.T) {
	const job = 70_000
	for _, own := range []int{0, 1, 1000, standIns - 1, standIns, 1<<32 - 2} {
		for _, id := range []int{0, 1, 999, 1000, 1001, standIns - 2, standIns - 1, standIns, own} {
			var got []int
			for _, r := range withStandIns(own, job) {
				if id >= r.ContainerID && id < r.ContainerID+r.Size {
					got = append(got, r.HostID+id-r.ContainerID)
				}
			}
			switch {
			case id == own && len(got) == 1 && got[0] == job:
			case id != own && id < standIns && len(got) == 1 && got[0] == firstStandIn+id:
			case id != own && id >= standIns && len(got) == 0:
			default:
				t.Errorf("for the caller %d, the id %d maps to %v", own, id, got)
			}
		}
	}
}

func TestAGroupWithoutAStandInRefusesEverySource(t *testing.T) {
	err := new(Probe).Check(&Caller{UID: 1000, GID: 1000, Groups: []int{27, standIns}}, Source{})
	if err == nil || !strings.Contains(err.Error(), "your group 2147483647") {
		t.Errorf("got %v, want a refusal that names the group", err)
	}
}
