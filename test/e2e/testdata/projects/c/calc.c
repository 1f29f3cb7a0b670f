#include <stdio.h>

static int add(int a, int b) { return a + b; }

int main(void) {
  if (add(40, 2) == 42) return 0;
  puts("wrong sum");
  return 1;
}
