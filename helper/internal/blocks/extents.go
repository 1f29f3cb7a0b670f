package blocks

import (
	"maps"
	"slices"
	"sort"
)

const (
	// blockSize is the unit in which a file borrows.
	blockSize = 4096
	// zoneSize bounds a list of extents, and so what one change has to move in memory.
	zoneSize = 16 << 20
)

// A layerID names a layer. Zero stands for none.
type layerID uint64

// An extent says that the bytes from Start to End are those which a layer has at the same offsets.
type extent struct {
	Start, End int64
	Layer      layerID
}

// extents has, for each zone, a sorted list of extents that do not overlap.
type extents map[int64][]extent

// set replaces whatever covers the range of e. Without a layer it leaves a gap there.
func (all extents) set(e extent) {
	for e.Start < e.End {
		zone, part := e.Start/zoneSize, e
		part.End = min(e.End, (zone+1)*zoneSize)
		if list := replace(all[zone], part); len(list) > 0 {
			all[zone] = list
		} else {
			delete(all, zone)
		}
		e.Start = part.End
	}
}

func replace(list []extent, e extent) []extent {
	from := sort.Search(len(list), func(i int) bool { return list[i].End >= e.Start })
	to := sort.Search(len(list), func(i int) bool { return list[i].Start > e.End })
	var before, after extent
	if from < to {
		before, after = list[from], list[to-1]
		before.End, after.Start = min(before.End, e.Start), max(after.Start, e.End)
	}
	joined := make([]extent, 0, 3)
	for _, next := range []extent{before, e, after} {
		switch last := len(joined) - 1; {
		case next.Start >= next.End || next.Layer == 0:
		case last >= 0 && joined[last].End == next.Start && joined[last].Layer == next.Layer:
			joined[last].End = next.End
		default:
			joined = append(joined, next)
		}
	}
	return slices.Replace(list, from, to, joined...)
}

// split cuts a range into what each layer has of it, in order. A gap is an extent without a layer.
func (all extents) split(start, end int64) (parts []extent) {
	at := start
	for zone := start / zoneSize; zone*zoneSize < end; zone++ {
		list := all[zone]
		for _, e := range list[sort.Search(len(list), func(i int) bool { return list[i].End > start }):] {
			if e.Start >= end {
				break
			}
			if e.Start > at {
				parts = append(parts, extent{Start: at, End: e.Start})
			}
			at = min(e.End, end)
			parts = append(parts, extent{max(e.Start, start), at, e.Layer})
		}
	}
	if at < end {
		parts = append(parts, extent{Start: at, End: end})
	}
	return parts
}

// list returns every extent, in order.
func (all extents) list() (sorted []extent) {
	for _, zone := range slices.Sorted(maps.Keys(all)) {
		sorted = append(sorted, all[zone]...)
	}
	return sorted
}

func (all extents) bytes() (sum int64) {
	for _, list := range all {
		for _, e := range list {
			sum += e.End - e.Start
		}
	}
	return sum
}

func roundDown(offset int64) int64 { return offset &^ (blockSize - 1) }
func roundUp(offset int64) int64   { return roundDown(offset + blockSize - 1) }
