package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
)

// serve starts a stand-in for Firecracker's API, and returns its socket.
func serve(t *testing.T, handler http.HandlerFunc) string {
	t.Helper()
	socket := filepath.Join(t.TempDir(), "api")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := httptest.NewUnstartedServer(handler)
	server.Listener.Close()
	server.Listener = listener
	server.Start()
	t.Cleanup(server.Close)
	return socket
}

func TestEachCommandMakesItsCalls(t *testing.T) {
	for command, want := range map[string][]string{
		`boot {"MemoryMB":256,"CPUs":2,"CommandLine":"quiet","ImageDrives":2,"TrackDirtyPages":true,"SyncScratch":true}`: {
			`PUT /machine-config {"mem_size_mib":256,"smt":false,"track_dirty_pages":true,"vcpu_count":2}`,
			`PUT /boot-source {"boot_args":"quiet","initrd_path":"/initramfs","kernel_image_path":"/vmlinux"}`,
			`PUT /drives/scratch {"cache_type":"Writeback","drive_id":"scratch","is_read_only":false,"is_root_device":false,"path_on_host":"/scratch"}`,
			`PUT /drives/image0 {"cache_type":"Unsafe","drive_id":"image0","is_read_only":true,"is_root_device":false,"path_on_host":"/image0"}`,
			`PUT /drives/image1 {"cache_type":"Unsafe","drive_id":"image1","is_read_only":true,"is_root_device":false,"path_on_host":"/image1"}`,
			`PUT /vsock {"guest_cid":3,"uds_path":"/vsock.sock"}`,
			`PUT /actions {"action_type":"InstanceStart"}`,
		},
		"snapshot": {
			`PATCH /vm {"state":"Paused"}`,
			`PUT /snapshot/create {"mem_file_path":"/next-memory","snapshot_path":"/next-state","snapshot_type":"Diff"}`,
		},
		"restore": {`PUT /snapshot/load {"mem_file_path":"/memory","resume_vm":true,"snapshot_path":"/state"}`},
	} {
		calls := make(chan string, 16)
		socket := serve(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			calls <- fmt.Sprint(r.Method, " ", r.URL, " ", strings.TrimSpace(string(body)))
			w.WriteHeader(http.StatusNoContent)
		})
		if err := run(socket, strings.Fields(command)); err != nil || len(calls) != len(want) {
			t.Fatalf("%s: %d calls, %v", command, len(calls), err)
		}
		for _, call := range want {
			if got := <-calls; got != call {
				t.Errorf("%s: got %s, want %s", command, got, call)
			}
		}
	}
}

func TestARefusalNamesItsStep(t *testing.T) {
	for want, message := range map[string]string{"no such guest": "no such guest", "unexpected EOF": strings.Repeat("x", 2*maxAnswers)} {
		socket := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusBadRequest)
			fmt.Fprintf(w, `{"fault_message": %q}`, message)
		})
		err := run(socket, []string{"snapshot"})
		if err == nil || !strings.HasPrefix(err.Error(), "pause the guest: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("got %.200v, want %q", err, want)
		}
	}
}

func TestWrongArgumentsAreRefused(t *testing.T) {
	for _, args := range [][]string{nil, {"boot"}, {"boot", "{"}, {"restore", "more"}, {"halt"}} {
		if _, err := parse(newClient(""), args); err == nil {
			t.Errorf("%q was accepted", args)
		}
	}
}
