package rpc

// A Secret is a value for one job. It is never stored, hashed or logged, and is masked in the job's output.
type Secret struct {
	// Env names the variable.
	Env   string `json:"env"`
	Value string `json:"value,omitzero"`
	// Hosts, unless empty, keeps the value out of the sandbox. The variable has a
	// placeholder, which becomes the value in the headers of HTTPS requests to these.
	Hosts []string `json:"hosts,omitzero"`
}

// NetworkReport says where a job has connected to, by host and port.
type NetworkReport struct {
	Allowed []Connections `json:"allowed"`
	Denied  []Connections `json:"denied"`
	// Truncated is set if there were more than a list holds.
	Truncated bool `json:"truncated"`
}

// Connections are those to one host and port.
type Connections struct {
	Host string `json:"host"`
	// Port is zero for a name that was only looked up.
	Port  int   `json:"port"`
	Count int64 `json:"count"`
	// Bytes went either way, and SentBytes of them out of the sandbox.
	Bytes     int64 `json:"bytes"`
	SentBytes int64 `json:"sent_bytes"`
	// Error is why the latest that failed did so, although it was allowed.
	Error string `json:"error,omitzero"`
	// Hint says what to allow, for those that were denied.
	Hint string `json:"hint,omitzero"`
}

// ReplayParams are those of job.replay.
type ReplayParams struct {
	JobID JobID `json:"job_id"`
	// Secrets has a value for each of the job's. Their hosts are as recorded.
	Secrets []Secret `json:"secrets,omitzero"`
}
