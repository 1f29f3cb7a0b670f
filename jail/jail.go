// Package jail isolates a process tree from its host.
//
// It has two halves. Outside, Launch starts the guest agent in new namespaces
// and sends it a plan. Inside, the agent calls Enter to build the root file
// system, Cell.Seal to give up its own powers, and Cell.Confine for what is left
// to do between the job's fork and its exec.
//
// It is a part of agent-runner's implementation: programs use packages rpc and daemon.
package jail

import "github.com/agent-runner/agent-runner/internal/wire"

// AgentName is the argv[0] under which the guest agent runs.
const AgentName = "agent-runner-guest"

// What the inside of a full jail looks like.
const (
	workspacePath = "/workspace"
	homePath      = "/home/job"
	tmpPath       = "/tmp"
	userName      = "job"
	hostName      = "sandbox"
	insideID      = 1000 // the job's uid and gid
	systemPath    = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// scratchFolders are what the job may write, by their places in a full jail.
var scratchFolders = map[string]string{workspacePath: "/workspace", homePath: "/home", tmpPath: "/tmp"}

// scratchFolder returns where one of them is on the host.
func (p *plan) scratchFolder(place string) string { return p.Scratch.Source + scratchFolders[place] }

// socketFD is the agent's connection. The descriptors in its plan follow.
const socketFD = 3

// typePlan is the first frame on that connection, written by Launch before
// anyone else holds the other end.
const typePlan wire.Type = 255

// plan is what the agent is to build.
type plan struct {
	Reduced    bool
	Relayed    bool
	ReadOnly   bool
	Image      *imagePlan `json:",omitzero"`
	Scratch    bind       // holds scratchFolders
	Toolchains []bind
	ShmBytes   int64
	CgroupFDs  []int
}

// bind is a folder of the host that appears in the jail.
type bind struct {
	Source string
	// FD, unless zero, is a detached mount of Source, made by a launcher that
	// can reach folders which the job's user cannot.
	FD int
}
