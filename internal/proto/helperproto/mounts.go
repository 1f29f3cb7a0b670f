package helperproto

// These bounds keep a request for mounts, and its reply, within one message.
const (
	MaxSources = 200
	// MaxSourceBytes bounds the paths of all sources together, as JSON.
	MaxSourceBytes = 48 << 10
	// MaxRefusal is how many characters a refusal has.
	MaxRefusal = 200
)

// WithoutRights starts the refusal of a source that the caller can open, and in which no job can have the caller's rights.
const WithoutRights = "the helper cannot give a job your rights there"

// A MountsID names a set of sources for as long as that is open.
type MountsID string

// A Source is a file or a directory of the host that a caller wants mounted.
type Source struct {
	Path     string
	Writable bool `json:",omitzero"`
}

// Opened says what has come of a list of sources.
type Opened struct {
	ID MountsID
	// Refusals has an element for each source, which is empty if that is open. A jail has the open ones, in their order.
	Refusals []string
}

// Mounts are sources that are held open.
type Mounts struct {
	Opened
	// Lost reports whether the helper that held them has gone.
	Lost func() bool
	// Release closes them. The jails that have them keep them.
	Release func()
}
