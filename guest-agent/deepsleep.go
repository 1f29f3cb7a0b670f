//go:build deepsleep

package guestagent

import _ "unsafe" // The directive needs it.

// Go has no setting for this period, so we name the runtime's own variable. The linker allows that only with -checklinkname=0, hence the build tag.
// A build without the tag differs only in that an idle agent wakes each minute. TestAnIdleAgentSetsItselfNoAlarm notices if Go renames the variable.
//
//go:linkname collectionPeriod runtime.forcegcperiod
