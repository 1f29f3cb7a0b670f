package store

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// This file is the map of a store: other packages ask it for paths, and name no file themselves.
// docs/store.md says what the files hold.

// The top of a store. It is also the CallerDir of the store's owner.
const (
	markerName    = fstree.StoreMarker
	gitignoreName = ".gitignore"
	indexName     = "index.db"
	budgetName    = "budget.db"
	ledgerName    = "retention.state"
	schedulesName = "schedules" // with three suffixes: see ScheduleFiles
	auditName     = "audit"
	keysName      = "keys"
	pendingName   = "pending"
	scratchName   = "scratch"
	jailEtcName   = "jail-etc"
	cpuClaimsName = "cpus.lock"
	callersName   = "callers"
	pulledName    = "pulled-images"

	runsName       = "runs"
	contentName    = "content"
	workspacesName = "workspaces"
	sandboxesName  = "sandboxes"
	savedName      = "sandbox-checkpoints"
	cachesName     = "build-caches"
	builtName      = "built-images"
	templatesName  = "e2b-templates" // Only a key has one.
)

// reservedNames keep a directory from becoming a store. A store deletes what it finds
// under its own names, and a project that was a store could no longer be copied.
var reservedNames = []string{
	runsName, callersName, contentName, workspacesName, sandboxesName, savedName, cachesName, builtName, pulledName, scratchName, jailEtcName, pendingName,
	indexName, budgetName, schedulesName + ".db", auditName, keysName, ".git",
}

// Dir returns the store's directory.
func (s *Store) Dir() string { return s.dir }

// BudgetPath returns the database of the callers' hourly budgets.
func (s *Store) BudgetPath() string { return join(s.dir, budgetName) }

// LedgerPath returns the file in which embedded runners keep count of the store's size.
func (s *Store) LedgerPath() string { return join(s.dir, ledgerName) }

// ScratchDir returns the directory in which an embedded runner builds its sandboxes.
func (s *Store) ScratchDir() string { return join(s.dir, scratchName) }

// JailEtcDir returns the directory in which an embedded runner keeps the /etc of its jails.
func (s *Store) JailEtcDir() string { return join(s.dir, jailEtcName) }

// CPUClaimsPath returns the empty file whose locks say on which CPUs commands are running.
func (s *Store) CPUClaimsPath() string { return join(s.dir, cpuClaimsName) }

// ScheduleFiles are the paths of a store's schedules.
type ScheduleFiles struct {
	Database string
	// Lock is held by the process that has the schedules.
	Lock string
	// Armed exists while any schedule is to fire, so that systemd can start the daemon.
	Armed string
}

// ScheduleFiles returns the paths of the store's schedules.
func (s *Store) ScheduleFiles() ScheduleFiles {
	stem := join(s.dir, schedulesName)
	return ScheduleFiles{Database: stem + ".db", Lock: stem + ".lock", Armed: stem + ".armed"}
}

// An AuditDir holds the audit log, in numbered files.
type AuditDir string

// AuditDir returns the directory of the audit log.
func (s *Store) AuditDir() AuditDir { return AuditDir(join(s.dir, auditName)) }

// File returns the file of the log that has a number.
func (a AuditDir) File(number int) string { return join(a, fmt.Sprintf("%08d.jsonl", number)) }

// AuditFileNumber returns the number of a file in an AuditDir. It fails for any other name.
func AuditFileNumber(name string) (int, error) {
	return strconv.Atoi(strings.TrimSuffix(name, ".jsonl"))
}

// A KeysDir holds the API keys.
type KeysDir string

// KeysDir returns the directory of the API keys.
func (s *Store) KeysDir() KeysDir { return KeysDir(join(s.dir, keysName)) }

// Key returns the file of a key. The id must be a valid one.
func (k KeysDir) Key(id rpc.KeyID) string { return join(k, string(id)+".json") }

// A CallerDir holds all that is one caller's.
type CallerDir string

// CallerDir returns the directory of a caller, which need not exist.
func (s *Store) CallerDir(caller Caller) CallerDir {
	if caller == "" {
		return CallerDir(s.dir)
	}
	return CallerDir(join(s.dir, callersName, string(caller)))
}

// Runs returns the directory that has a Dir for each job.
func (c CallerDir) Runs() string { return join(c, runsName) }

// Run returns the directory of a job. The id must be a valid one.
func (c CallerDir) Run(id rpc.JobID) Dir { return Dir(join(c, runsName, string(id))) }

// Content returns the content store that the caller's snapshots share.
func (c CallerDir) Content() ContentDir { return ContentDir(join(c, contentName)) }

// Workspaces returns the directory that has a WorkspaceDir for each workspace.
func (c CallerDir) Workspaces() string { return join(c, workspacesName) }

// Workspace returns the directory of a workspace. The id must be a valid one.
func (c CallerDir) Workspace(id rpc.WorkspaceID) WorkspaceDir {
	return WorkspaceDir(join(c, workspacesName, string(id)))
}

// Caches returns the directory that has a WorkspaceDir for each build cache.
func (c CallerDir) Caches() string { return join(c, cachesName) }

// Cache returns the directory of the build cache whose name has a hash.
func (c CallerDir) Cache(hash fstree.Hash) WorkspaceDir {
	return WorkspaceDir(join(c, cachesName, hex.EncodeToString(hash[:16])))
}

// An ImagesDir has the records of some images. Their layers are the helper's.
type ImagesDir string

// Images returns the directory of the images that the caller has built.
func (c CallerDir) Images() ImagesDir { return ImagesDir(join(c, builtName)) }

// PulledImages returns the directory of the images that any caller has had pulled.
func (s *Store) PulledImages() ImagesDir { return ImagesDir(join(s.dir, pulledName)) }

// Catalog returns the file that lists the images.
func (i ImagesDir) Catalog() string { return join(i, "catalog.json") }

// Config returns the file with the config of the image that has a valid digest.
func (i ImagesDir) Config(digest string) string {
	return join(i, strings.TrimPrefix(digest, "sha256:")+".json")
}

// ContextPrefix begins the name of a directory in an ImagesDir that has a copy of a build's context, while that is locked.
const ContextPrefix = "context-"

// A TemplatesDir has the templates and snapshots of a key for E2B's API.
type TemplatesDir string

// Templates returns that directory.
func (c CallerDir) Templates() TemplatesDir { return TemplatesDir(join(c, templatesName)) }

// Records returns the directory that has a file for each template.
func (t TemplatesDir) Records() string { return join(t, "records") }

// Record returns the file of the template with a valid id.
func (t TemplatesDir) Record(id string) string { return join(t, "records", id+".json") }

// Log returns the file with the log of a build that has ended. The id must be a valid one.
func (t TemplatesDir) Log(build string) string { return join(t, "logs", build+".json") }

// Uploads returns the directory of the archives that builds copy from.
func (t TemplatesDir) Uploads() string { return join(t, "uploads") }

// Sandboxes returns the directory that has a SandboxDir for each live sandbox.
func (c CallerDir) Sandboxes() string { return join(c, sandboxesName) }

// Sandbox returns the directory of a live sandbox. The id must be a valid one.
func (c CallerDir) Sandbox(id rpc.SandboxID) SandboxDir {
	return SandboxDir(join(c, sandboxesName, string(id)))
}

// NewSandbox returns the name that a sandbox's directory has until it is locked. Only the holder of the lock on Sandboxes uses it.
func (c CallerDir) NewSandbox() string { return join(c, sandboxesName, NewPrefix+"sandbox") }

// SandboxCheckpoints returns the directory that has a SandboxDir for each checkpoint of a sandbox.
func (c CallerDir) SandboxCheckpoints() string { return join(c, savedName) }

// SandboxCheckpoint returns the directory of such a checkpoint. The id must be a valid one.
func (c CallerDir) SandboxCheckpoint(id rpc.CheckpointID) SandboxDir {
	return SandboxDir(join(c, savedName, string(id)))
}

// A SandboxDir is the directory of a live sandbox, or of a checkpoint, which is like one that never runs.
type SandboxDir string

// ID returns the sandbox's id.
func (s SandboxDir) ID() rpc.SandboxID { return rpc.SandboxID(filepath.Base(string(s))) }

// Record returns the file of the sandbox's settings and state.
func (s SandboxDir) Record() string { return join(s, "sandbox.json") }

// Workspace returns the same directory, as the private workspace that has the sandbox's own files.
func (s SandboxDir) Workspace() WorkspaceDir { return WorkspaceDir(s) }

// Input returns the place of the files that a sandbox starts with, while it is being made.
func (s SandboxDir) Input() SnapshotDir {
	return SnapshotDir{join(s, "input"), s.Workspace().Content()}
}

// Hidden returns a new name for the directory while it is being deleted.
func (s SandboxDir) Hidden() SandboxDir { return SandboxDir(join(s, "..", DeletedPrefix+rand.Text())) }

// A Dir is the directory of a run, in a store or copied out of one.
type Dir string

const (
	requestName   = "request.json"
	stateName     = "status.json"
	resultName    = "result.json"
	inputName     = "stdin.txt"
	artifactsName = "artifacts"
	changesName   = "changes"
	cancelName    = "cancel"
	// purgedName is an empty file in a run that has lost its snapshot and its changes with its workspace.
	purgedName = "workspace-deleted"
)

// unpurgedNames are what a purge leaves: what the caller sent, and what it asked to get back.
var unpurgedNames = []string{requestName, stateName, resultName, "stdout.txt", "stderr.txt", inputName, artifactsName, purgedName}

// OutputPath returns the file of an output stream.
func (d Dir) OutputPath(stream rpc.Stream) string { return join(d, string(stream)+".txt") }

// ProgressPath returns the file that lets another daemon go on with an output stream. Only a job that is running has one.
func (d Dir) ProgressPath(stream rpc.Stream) string { return join(d, string(stream)+".progress") }

// InputPath returns the file that holds what job.input sent.
func (d Dir) InputPath() string { return join(d, inputName) }

// ResultPath returns the file that a run has once it has ended.
func (d Dir) ResultPath() string { return join(d, resultName) }

// ArtifactsDir returns the directory that has the run's artifacts, at their paths.
func (d Dir) ArtifactsDir() string { return join(d, artifactsName) }

// ChangesDir returns the directory of what the job changed.
func (d Dir) ChangesDir() ChangesDir { return ChangesDir(join(d, changesName)) }

// CancelFIFO returns the FIFO of a job that runs embedded. Such a job's process has
// no socket, so another process that shares the store cancels the job through this.
func (d Dir) CancelFIFO() string { return join(d, cancelName) }

// Snapshot returns the place of the job's input.
func (d Dir) Snapshot() SnapshotDir {
	return SnapshotDir{string(d), CallerDir(join(d, "../..")).Content()}
}

// Outcome returns the place of a snapshot of a live directory after its job, while the two are compared.
func (d Dir) Outcome() SnapshotDir { return SnapshotDir{join(d, "outcome"), d.Snapshot().Content} }

// A ChangesDir holds a set of changes, and the new contents.
type ChangesDir string

// Set returns the file of the rpc.ChangeSet.
func (c ChangesDir) Set() string { return join(c, "changes.json") }

// Content returns the file of the new content with that hash.
func (c ChangesDir) Content(sha256 string) string { return join(c, filepath.Base(sha256)) }

// A SnapshotDir is a directory that has a snapshot, with the content store that the snapshot may use.
type SnapshotDir struct {
	Path    string
	Content ContentDir
}

// Manifest returns the file that names the snapshot.
func (s SnapshotDir) Manifest() string { return join(s.Path, "snapshot.json") }

// Files returns the directory in which a self-contained snapshot has its files.
func (s SnapshotDir) Files() string { return join(s.Path, "snapshot") }

// A ContentDir holds objects by their SHA-256. The first byte of that names a shard, which is a directory.
type ContentDir string

// ShardName returns the path of an object's shard within a ContentDir.
func ShardName(hash fstree.Hash) string { return hex.EncodeToString(hash[:1]) }

// ObjectName returns the path of an object within a ContentDir.
func ObjectName(hash fstree.Hash) string {
	var name [2*len(hash) + 1]byte
	hex.Encode(name[:], hash[:1])
	name[2] = '/'
	hex.Encode(name[3:], hash[1:])
	return string(name[:])
}

// Object returns the file of an object.
func (c ContentDir) Object(hash fstree.Hash) string { return string(c) + "/" + ObjectName(hash) }

// WithheldOf returns the file that lists what has been withheld of a directory in which jobs have worked directly.
func (c ContentDir) WithheldOf(dir string) string {
	return join(c, "withheld", fmt.Sprintf("%x", sha256.Sum256([]byte(dir))))
}

// StatCaches returns the directory of the stat caches. Each is a base file, and a file whose name adds RecentSuffix.
func (c ContentDir) StatCaches() string { return join(c, "stat") }

// RecentSuffix ends the name of the part of a stat cache that changes often.
const RecentSuffix = ".recent"

// A name with HiddenPrefix is that of a workspace, a sandbox or a checkpoint which is being made or deleted.
const (
	HiddenPrefix        = "."
	NewPrefix           = ".new-"
	DeletedPrefix       = ".gone-"
	NewCheckpointPrefix = ".taking-"
)

// A WorkspaceDir is the directory of a workspace.
type WorkspaceDir string

// Record returns the file of the workspace's settings.
func (w WorkspaceDir) Record() string { return join(w, "workspace.json") }

// Files returns the directory of the workspace's files, unless they are on a volume.
func (w WorkspaceDir) Files() string { return join(w, "files") }

// SSHKey returns the file of the workspace's private key.
func (w WorkspaceDir) SSHKey() string { return join(w, "ssh_key") }

// SecretPrints returns the file of the fingerprints of the secrets that the workspace's jobs have had.
func (w WorkspaceDir) SecretPrints() string { return join(w, "secrets", "prints.json") }

// RestoreMark returns the file that names a checkpoint while that is being restored.
func (w WorkspaceDir) RestoreMark() string { return join(w, "restoring") }

// TurnLock returns the file whose lock is the right to rewrite the workspace from a copy.
func (w WorkspaceDir) TurnLock() string { return join(w, "turn") }

// WriteLock returns the file whose lock makes the calls that write files take turns.
func (w WorkspaceDir) WriteLock() string { return join(w, "writing") }

// Checkpoints returns the directory that has a CheckpointDir for each checkpoint.
func (w WorkspaceDir) Checkpoints() string { return join(w, "checkpoints") }

// Checkpoint returns the directory of a checkpoint. The name must be a valid one.
func (w WorkspaceDir) Checkpoint(name string) CheckpointDir {
	return CheckpointDir{SnapshotDir{join(w.Checkpoints(), name), w.Content()}}
}

// Content returns the content store of the workspace's owner.
func (w WorkspaceDir) Content() ContentDir { return CallerDir(join(w, "../..")).Content() }

// An Origin is one of the snapshots of a workspace that was copied from a directory.
type Origin string

// OriginFirst and OriginReplaced exist once changes have been applied to that directory.
const (
	OriginBase     Origin = "base"     // what the directory is known to have
	OriginSeen     Origin = "seen"     // the workspace at the latest comparison
	OriginHost     Origin = "host"     // all of the directory, version control data too, when it was last taken in
	OriginIncoming Origin = "incoming" // the same, at the latest look
	OriginPending  Origin = "pending"  // the same, while it is being taken in
	OriginFirst    Origin = "first"    // the base as it was copied
	OriginReplaced Origin = "replaced" // what the applied changes have replaced
)

// At returns the Origin that keeps this one as it was at a checkpoint.
func (o Origin) At(checkpoint string) Origin { return o + "@" + Origin(checkpoint) }

// SyncState returns the file that has the workspace's conflicts with that directory, as at a checkpoint or with "" now.
func (w WorkspaceDir) SyncState(checkpoint string) string {
	return join(w.Origins(), strings.TrimSuffix("sync@"+checkpoint, "@")+".json")
}

// TakenSince returns the file that lists the paths which have been taken in from that directory since a checkpoint.
func (w WorkspaceDir) TakenSince(checkpoint string) string {
	return join(w.Origins(), "taken@"+checkpoint)
}

// Origins returns the directory that has the workspace's Origin snapshots and its ChangesDir.
func (w WorkspaceDir) Origins() string { return join(w, "origin") }

// Origin returns the place of one of those snapshots.
func (w WorkspaceDir) Origin(o Origin) SnapshotDir {
	return SnapshotDir{join(w.Origins(), string(o)), w.Content()}
}

// ChangesDir returns the directory of the changes that the latest comparison found.
func (w WorkspaceDir) ChangesDir() ChangesDir { return ChangesDir(join(w.Origins(), changesName)) }

// SnapshotParents returns the directories in which each entry may be a SnapshotDir.
// With the runs, they are the roots from which a collection marks the content that is in use.
func (w WorkspaceDir) SnapshotParents() []string { return []string{w.Checkpoints(), w.Origins()} }

// A CheckpointDir is the directory of a checkpoint.
type CheckpointDir struct{ SnapshotDir }

// Name returns the checkpoint's name.
func (c CheckpointDir) Name() string { return filepath.Base(c.Path) }

// Record returns the file that describes the checkpoint.
func (c CheckpointDir) Record() string { return join(c.Path, "checkpoint.json") }

// Modes returns the file in which a checkpoint of format 1 has its permissions and hard links.
func (c CheckpointDir) Modes() string { return join(c.Path, "modes") }

func join[D ~string](dir D, names ...string) string {
	return filepath.Join(append([]string{string(dir)}, names...)...)
}
