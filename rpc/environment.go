package rpc

// A Mount shows a directory or a file of the host in a jail. It is opened with the caller's rights.
type Mount struct {
	// Source is an absolute path of the host.
	Source string `json:"source"`
	// Target is where it appears: an absolute path, or one that starts with "~/" for the job's home. The default is Source.
	Target string `json:"target,omitzero"`
	// Writable lets the job change the host's files. By default the mount is read-only.
	Writable bool `json:"writable,omitzero"`
	// PrivateWrites lets the job write to a directory, on a layer that goes with the sandbox. The host's files stay as they are.
	PrivateWrites bool `json:"private_writes,omitzero"`
	// Hidden are paths from Source that the job finds empty.
	Hidden []string `json:"hidden,omitzero"`
	// Optional lets the job run without a mount that cannot be had. Its policy_decision.messages then say so.
	Optional bool `json:"optional,omitzero"`
}

// An Environment is what a sandbox gets of the caller's own set-up, beside its mounts.
type Environment struct {
	// Path has the absolute directories in which programs are found, before the sandbox's own.
	// It is passed over where the operator lists programs.
	Path []string `json:"path,omitzero"`
	// Variables lie beneath Command.Env. One that the operator denies is left out.
	Variables map[string]string `json:"variables,omitzero"`
	// Home is the absolute path of the caller's home. The sandbox has a writable directory there,
	// and the mounts in it appear in the job's own home too.
	Home string `json:"home,omitzero"`
	// Links are symlinks with their targets, and Files are files with their texts, each by its absolute path.
	// They are made where the sandbox has nothing.
	Links map[string]string `json:"links,omitzero"`
	Files map[string]string `json:"files,omitzero"`
	// Authorities are certificates, as PEM, that programs trust beside the system's.
	Authorities string      `json:"authorities,omitzero"`
	Git         GitSettings `json:"git,omitzero"`
	// Umask is that of the sandbox's commands and file methods, in octal. The default is "022".
	Umask string `json:"umask,omitzero"`
	// Cache names a directory that is the job's ~/.cache, and lasts for the caller's later jobs with the same name.
	// It is for a one-shot job outside a persistent workspace, in a jail.
	Cache string `json:"cache,omitzero"`
}

// GitSettings are the texts of the files with which a user sets git up for all repositories.
type GitSettings struct {
	Config     string `json:"config,omitzero"`
	Ignore     string `json:"ignore,omitzero"`
	Attributes string `json:"attributes,omitzero"`
}
