package api

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/schedule"
	"github.com/agent-runner/agent-runner/rpc"
)

func manual(t *testing.T, page string) string {
	t.Helper()
	text, err := os.ReadFile("../../../docs/" + page)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// A parameter may be in its row, or on a page that the row's second cell links to.
func TestTheReferenceHasEachMethodWithItsParameters(t *testing.T) {
	quoted, link := regexp.MustCompile("`([a-z_.0-9]+)`"), regexp.MustCompile(`\]\(([\w-]+\.md)`)
	table := rows()
	var documented []string
	for _, row := range regexp.MustCompile("(?m)^\\| (`\\w+\\.\\w+`.*?) \\|(.*?)\\|").FindAllStringSubmatch(manual(t, "api.md"), -1) {
		texts := []string{row[2]}
		for _, page := range link.FindAllStringSubmatch(row[2], -1) {
			texts = append(texts, manual(t, page[1]))
		}
		for _, name := range quoted.FindAllStringSubmatch(row[1], -1) {
			documented = append(documented, name[1])
			if table[name[1]].params == nil {
				continue
			}
			params, err := jsonschema.ForType(table[name[1]].params, schemaOptions())
			if err != nil {
				t.Fatal(err)
			}
			for field := range params.Properties {
				if !strings.Contains(strings.Join(texts, " "), "`"+field+"`") {
					t.Errorf("%s: %s is not documented", name[1], field)
				}
			}
		}
	}
	slices.Sort(documented)
	if served := slices.Sorted(maps.Keys(table)); !slices.Equal(documented, served) {
		t.Errorf("the reference has\n%q\nand the table\n%q", documented, served)
	}
}

// The threat model promises what a public key can call, so a change to that must be deliberate.
func TestWhoMayCallWhat(t *testing.T) {
	callers := map[string]auth.Caller{"operator": {}, "user": {Name: "1000"}, "confined": {Workspace: "w"}}
	refused := map[string][]string{}
	var confined []string
	table := rows()
	for _, name := range slices.Sorted(maps.Keys(table)) {
		for who, caller := range callers {
			if table[name].access.checkCaller(caller, name) != nil {
				refused[who] = append(refused[who], name)
			} else if who == "confined" {
				confined = append(confined, name)
			}
		}
	}
	if refused["operator"] != nil || strings.Join(refused["user"], " ") != "key.create key.list key.revoke system.reload" {
		t.Errorf("refused: %q to the operator, and %q to a user", refused["operator"], refused["user"])
	}
	want := strings.Fields(`job.artifacts job.attach job.cancel job.changes job.diff job.get job.read_artifact job.wait rpc.discover
		workspace.checkpoint workspace.clone workspace.diff workspace.exec workspace.files workspace.git workspace.grep
		workspace.info workspace.read workspace.remove workspace.restore workspace.settings workspace.write`)
	if !slices.Equal(confined, want) {
		t.Errorf("a confined caller may call %q", confined)
	}
}

// The server has no services, so a call that got past its row would panic.
func TestNoRowLetsAConfinedCallerIntoAnotherWorkspace(t *testing.T) {
	for name, m := range rows() {
		if !strings.HasPrefix(name, "workspace.") || m.access < inWorkspace {
			continue
		}
		var entry rpc.AuditEntry
		_, err := m.invoke(t.Context(), Call{Caller: auth.Caller{Workspace: "own"}}, m.access, []byte(`{"id":"other"}`), &entry)
		if rpc.CodeOf(err) != rpc.CodeUnauthorized || entry.Workspace != "other" {
			t.Errorf("%s: %v, with an entry about %q", name, err, entry.Workspace)
		}
	}
}

// rows returns the table of a server whose services are not there.
func rows() map[string]Method { return NewServer(Services{Schedules: &schedule.Service{}}).Methods }
