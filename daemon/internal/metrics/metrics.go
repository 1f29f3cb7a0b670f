// Package metrics counts what a runner does. No label holds anything that a caller chose.
package metrics

import (
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/common/expfmt"

	"github.com/agent-runner/agent-runner/rpc"
)

// A Phase is a stage of a job, whose time is measured.
type Phase string

// These are the phases, in their order.
const (
	Snapshot Phase = "snapshot"
	Queue    Phase = "queue"
	Setup    Phase = "setup"
	Run      Phase = "run"
	Collect  Phase = "collect"
	Record   Phase = "record"
)

const prefix = "agent_runner_"

// Metrics are the counters of one runner.
type Metrics struct {
	jobs, denials, pool *prometheus.CounterVec
	starts, stops       *prometheus.CounterVec
	phases              *prometheus.HistogramVec
}

// New returns metrics that have counted nothing.
func New() *Metrics {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: prefix + name, Help: help}, labels)
	}
	m := &Metrics{
		jobs:    counter("jobs_total", "Jobs that have ended.", "status", "backend"),
		denials: counter("denials_total", "Jobs and calls that were refused.", "code", "door"),
		pool:    counter("pool_requests_total", "Jails that the helper had built ahead (hit), or had to build (miss).", "result"),
		starts:  counter("sandbox_starts_total", "Starts of live sandboxes.", "backend"),
		stops:   counter("sandbox_stops_total", "Stops of live sandboxes.", "cause"),
		phases: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: prefix + "job_phase_seconds", Help: "The time that jobs spent in each phase.", Buckets: prometheus.ExponentialBuckets(0.00025, 4, 12),
		}, []string{"phase"}),
	}
	m.pool.WithLabelValues("hit")
	m.pool.WithLabelValues("miss")
	return m
}

// Ended counts a job that has its result.
func (m *Metrics) Ended(status rpc.Status, backend rpc.BackendKind) {
	m.jobs.WithLabelValues(string(status), string(backend)).Inc()
}

// Denied counts a refusal.
func (m *Metrics) Denied(code rpc.Code, door rpc.Door) {
	m.denials.WithLabelValues(string(code), string(door)).Inc()
}

// Pooled counts a jail from the helper, as a hit if it was warm.
func (m *Metrics) Pooled(hit bool) {
	result := "miss"
	if hit {
		result = "hit"
	}
	m.pool.WithLabelValues(result).Inc()
}

// SandboxStarted counts a start of a live sandbox.
func (m *Metrics) SandboxStarted(backend rpc.BackendKind) {
	m.starts.WithLabelValues(string(backend)).Inc()
}

// SandboxStopped counts a stop of a live sandbox.
func (m *Metrics) SandboxStopped(cause rpc.StopCause) { m.stops.WithLabelValues(string(cause)).Inc() }

// Took counts a phase that has just ended. It returns the time, at which the next phase begins.
func (m *Metrics) Took(phase Phase, began time.Time) time.Time {
	now := time.Now()
	m.phases.WithLabelValues(string(phase)).Observe(max(now.Sub(began), 0).Seconds())
	return now
}

// A Load is how many jobs and live sandboxes a runner has at one moment.
type Load struct{ JobsQueued, JobsRunning, SandboxesRunning, SandboxesPaused, SandboxesStopped int }

// Text returns all metrics in Prometheus's format, with the load and the process's own figures.
func (m *Metrics) Text(load Load) (string, error) {
	gauge := func(name, help string, value int) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + name, Help: help}, func() float64 { return float64(value) })
	}
	all := prometheus.NewRegistry()
	all.MustRegister(m.jobs, m.denials, m.pool, m.starts, m.stops, m.phases,
		gauge("queue_depth", "Jobs that wait for a slot.", load.JobsQueued), gauge("jobs_running", "Jobs that have a slot.", load.JobsRunning),
		gauge("sandboxes_running", "Live sandboxes that are running.", load.SandboxesRunning), gauge("sandboxes_paused", "Live sandboxes that are paused.", load.SandboxesPaused),
		gauge("sandboxes_stopped", "Live sandboxes that are stopped.", load.SandboxesStopped),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	families, err := all.Gather()
	var text strings.Builder
	for i := 0; err == nil && i < len(families); i++ {
		_, err = expfmt.MetricFamilyToText(&text, families[i])
	}
	return text.String(), err
}
