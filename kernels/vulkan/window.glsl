// A window over volumes; see ops/window.h. Each vector is x, y and z. A thread's pixel is among OWN
// sides, and taps lead from it to pixels among OTHER sides.
ivec3 point_of(const Index i, const ivec3 sides) {
  return ivec3(i % sides.x, i / sides.x % sides.y, i / sides.x / sides.y % sides.z);
}

// Where a tap leads, or -1.
Signed follow(const Index pixel, const ivec3 tap) {
  const ivec3 at = point_of(pixel, OWN), span = at + PADDING - tap * DILATION;
  const uvec3 to = FROM_PLACE ? uvec3(span) / STRIDE : at * STRIDE - PADDING + tap * DILATION;
  if (FROM_PLACE && (any(lessThan(span, ivec3(0))) || to * STRIDE != span)) return -1;
  const Index line = (pixel / OWN.x / OWN.y / OWN.z * OTHER.z + to.z) * OTHER.y + to.y;
  return all(lessThan(to, uvec3(OTHER))) ? Signed(line * OTHER.x + to.x) : -1;
}

// Turns a place in the unfolded matrix into a pixel and a channel, unless it is in the padding.
bool unfold(inout Index pixel, inout Index column, const Index width) {
  pixel = Index(follow(pixel, point_of(column / width, WINDOW))), column %= width;
  return Signed(pixel) >= 0;
}

#define here (pixel * channels + lead + lane)
#define there (other * channels + lead + lane)
#define PERIOD(d) (FROM_PLACE && DILATION.d == 1 ? STRIDE.d : 1)  // of the taps that lie on a place
#define ALONG(d) \
  for (int d = (point_of(pixel, OWN) + PADDING).d % PERIOD(d); d < WINDOW.d; d += PERIOD(d))
#define EACH_TAP(statement) ALONG(z) ALONG(y) ALONG(x) { \
    const Signed other = follow(pixel, ivec3(x, y, z)), tap = (z * WINDOW.y + y) * WINDOW.x + x; \
    if (other >= 0) EACH_LANE statement; \
  }
