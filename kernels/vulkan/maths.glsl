// The functions that the rows of ops/elementwise.h call.
#define fabs abs
float sqrt_of(float x) { return sqrt(x); }
double sqrt_of(double x) { return sqrt(x); }
float log_of(float x) { return log(x); }
float exponential(float x) { return exp(x); }
float greatest(float a, float b) { return a > b || isnan(a) ? a : b; }
float least(float a, float b) { return a < b || isnan(a) ? a : b; }
double greatest(double a, double b) { return a > b || isnan(a) ? a : b; }
double least(double a, double b) { return a < b || isnan(a) ? a : b; }
