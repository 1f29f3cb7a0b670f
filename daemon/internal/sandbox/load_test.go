package sandbox

import (
	"net"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

func TestAMeasurementThatIsLateOrImpossibleHarmsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := onPipe(func(socket net.Conn) {
			defer socket.Close()
			conn, asked := wire.NewConn(socket), 0
			play(conn, []step{hello})
			_ = mux.New(conn, mux.Guest).Run(func(s *mux.Stream, request []byte) error {
				if guestproto.ParseRequest(request).Type == guestproto.RequestMeasure {
					asked++
				}
				if asked > 1 {
					go func() { _ = s.Answer(wire.Encode(&guestproto.Load{CPU: -1, MemoryBytes: -1, DiskBytes: 7})) }()
				}
				return nil
			}, wire.Frame.Unexpected)
		})
		defer s.Close()
		if err := s.AwaitBoot(t.Context()); err != nil {
			t.Fatal(err)
		}
		if err := s.SetUp(t.Context(), &guestproto.Setup{}, nil); err != nil {
			t.Fatal(err)
		}
		if _, err := s.Measure(t.Context()); err == nil || !strings.Contains(err.Error(), "not answered in time") {
			t.Errorf("without an answer: %v", err)
		}
		if load, err := s.Measure(t.Context()); err != nil || load != (guestproto.Load{DiskBytes: 7}) {
			t.Errorf("the next measurement: %+v, %v", load, err)
		}
	})
}
