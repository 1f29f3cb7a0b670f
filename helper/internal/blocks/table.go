package blocks

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc64"
	"io/fs"
	"os"
)

// A table is the file that says what another borrows. It is a list of records, each of four numbers of 64 bits, little-endian:
// a start, an end, a layer, and the CRC-64 (ISO) of those three.
//
//	the first      tableFormat, how many records the base has, and the layer that the latest seal has made
//	the base       the extents that were borrowed at that seal
//	the rest       with no layer: ranges that have been written or discarded since
//
// Only the rest is ever appended to, so only there can a power cut have torn a record.
type table struct {
	newest     layerID
	base, rest []extent
}

const (
	tableFormat = 1
	recordSize  = 32
)

var checksums = crc64.MakeTable(crc64.ISO)

func appendRecords(text []byte, records ...extent) []byte {
	for _, e := range records {
		for _, n := range []uint64{uint64(e.Start), uint64(e.End), uint64(e.Layer)} {
			text = binary.LittleEndian.AppendUint64(text, n)
		}
		text = binary.LittleEndian.AppendUint64(text, crc64.Checksum(text[len(text)-24:], checksums))
	}
	return text
}

func parseRecord(text []byte) (_ extent, isWhole bool) {
	number := func(i int) uint64 { return binary.LittleEndian.Uint64(text[8*i:]) }
	return extent{int64(number(0)), int64(number(1)), layerID(number(2))}, number(3) == crc64.Checksum(text[:24], checksums)
}

// encodeBase returns the table as it was at its seal.
func (t *table) encodeBase() []byte {
	return appendRecords(appendRecords(nil, extent{tableFormat, int64(len(t.base)), t.newest}), t.base...)
}

// readTable returns an empty table if there is no file.
func readTable(path string) (t table, _ error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return t, nil
	}
	if err != nil {
		return t, err
	}
	damaged := fmt.Errorf("%s is damaged, or of a newer format", path)
	if len(text) < recordSize {
		return t, damaged
	}
	first, isWhole := parseRecord(text)
	if !isWhole || first.Start != tableFormat {
		return t, damaged
	}
	t.newest = first.Layer
	for text = text[recordSize:]; len(text) >= recordSize; text = text[recordSize:] {
		switch e, isWhole := parseRecord(text); {
		case int64(len(t.base)) >= first.End && isWhole:
			t.rest = append(t.rest, e)
		case int64(len(t.base)) >= first.End:
		case isWhole:
			t.base = append(t.base, e)
		default:
			return t, damaged
		}
	}
	if int64(len(t.base)) != first.End {
		return t, damaged
	}
	return t, nil
}

// borrowed returns what the file borrows now.
func (t *table) borrowed() extents {
	all := extents{}
	for _, list := range [][]extent{t.base, t.rest} {
		for _, e := range list {
			all.set(e)
		}
	}
	return all
}
